from ramet.cli.commands import main

main()

from ramet.commands.app import main

main()

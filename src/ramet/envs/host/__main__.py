from ramet.envs.host.worker import main

if __name__ == "__main__":  # A process pool's workers import this file too.
    main()

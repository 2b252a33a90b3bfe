"""`python -m warptape` is the `warptape` command."""

from warptape.cli import main

if __name__ == "__main__":
    main()

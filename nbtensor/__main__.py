"""`python -m nbtensor` is the `nbtensor` command."""

from nbtensor.cli import main

if __name__ == "__main__":
    main()

"""`python -m pcclean` is the same as `pcclean`."""

from pcclean.cli import main

main()

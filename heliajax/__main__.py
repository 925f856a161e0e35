"""`python -m heliajax`."""

from heliajax.cli import main

main()

"""`python -m envkit` is the `envkit` command."""

from envkit.cli import main

raise SystemExit(main())

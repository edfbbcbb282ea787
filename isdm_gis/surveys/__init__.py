"""Survey files as one kind of record table, with a ledger of what was dropped."""

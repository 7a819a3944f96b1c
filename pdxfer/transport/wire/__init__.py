"""What the roles say to each other, and the rules that both work out alike. No I/O is here."""

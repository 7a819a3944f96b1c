"""What both roles share: their peers, the wire format, the control path and the data path."""

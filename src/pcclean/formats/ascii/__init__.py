"""Lines, parsing and formatting for delimited text, ASCII PLY and ASCII PCD."""

"""What watches the operators that the user's code runs."""

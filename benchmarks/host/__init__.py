"""What the host spends on an evaluation, beside another commit of this library."""

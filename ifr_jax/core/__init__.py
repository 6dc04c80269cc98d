"""The support set, the method interface and the operations that methods share. No I/O."""

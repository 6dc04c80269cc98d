"""Compares methods on episodes. Start reading at `evaluate.run_evaluation`."""

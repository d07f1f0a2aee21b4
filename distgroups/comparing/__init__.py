"""Recording a run, making its reference, and explaining a difference."""

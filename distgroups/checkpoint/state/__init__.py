"""A live job as a `State`: its model, its optimizer and its schedulers, by canonical name."""

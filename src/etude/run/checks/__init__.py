"""`etude check`: finds out why a recipe would not learn, without training."""

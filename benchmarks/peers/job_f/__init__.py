"""Job F as users write it without warptape. Each gives rows of symbol, time and then the features."""

"""Models that give one result for a whole text: embedders, rerankers and classifiers."""

"""`verify`, `eval` and `bench`: whether a model is sound, what it lost, and how fast it is."""

"""Published policies, each a small adapter around its maintained implementation."""

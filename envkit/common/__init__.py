"""Small pieces that every other layer may use. They import nothing else from envkit."""

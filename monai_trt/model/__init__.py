"""The user's module: what it holds, and copies of it that can be traced or tried out."""

"""What an engine calls: the client, its sequences and their steps."""

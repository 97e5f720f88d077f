__version__ = "0.3.0"

# A daemon serves the clients of its own version and of every earlier one.
PROTOCOL_VERSION = 2

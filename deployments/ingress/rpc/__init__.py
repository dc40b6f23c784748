"""The gRPC methods of each protocol."""

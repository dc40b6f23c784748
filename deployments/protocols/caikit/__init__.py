"""caikit-nlp. A call takes a request's set fields and gives its result's, for gRPC and HTTP alike."""

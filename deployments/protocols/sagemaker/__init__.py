"""SageMaker: the payloads of JumpStart, DJL and Seq2Seq, and the runtime API in front of them."""

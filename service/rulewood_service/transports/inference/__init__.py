"""The Open Inference Protocol, version 2.

Only the server imports this package. A process can register only one protobuf package named `inference`,
and a client process may already have tritonclient's or MLServer's.
"""

"""Times whole models against OpenVINO, ONNX Runtime and llama.cpp."""

#!/usr/bin/env bash
# Builds llama.cpp for this processor, and installs DeepSpeed, CTranslate2 and lm-eval, in an environment of their own.
set -euo pipefail
peers=${1:-"$(dirname "$0")/../.peers"}
python3 -m venv "$peers"
pip=$(realpath "$peers")/bin/pip
"$pip" install torch==2.13.0 transformers sentencepiece ninja setuptools wheel py-cpuinfo ctranslate2
# The source archive also holds the converter to GGUF.
"$pip" download --no-deps --no-binary llama-cpp-python --dest "$peers/download" llama-cpp-python
mkdir -p "$peers/llama-cpp-python"
tar xf "$peers"/download/*.tar.gz --strip-components 1 --directory "$peers/llama-cpp-python"
"$pip" install "$peers/llama-cpp-python"
DS_ACCELERATOR=cpu "$pip" install --no-build-isolation deepspeed
"$pip" install "lm_eval[api]" accelerate
cmake -S "$peers/llama-cpp-python/vendor/llama.cpp" -B "$peers/llama-server" -DCMAKE_BUILD_TYPE=Release \
  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build "$peers/llama-server" --target llama-server --parallel 2
# The RPC backend, as a library beside the binding's own.
ggml=$peers/llama-cpp-python/vendor/llama.cpp/ggml
libraries=$(realpath "$peers"/lib/python*/site-packages/llama_cpp/lib)
c++ -O2 -std=c++17 -shared -fPIC -I"$ggml/include" -I"$ggml/src" "$ggml"/src/ggml-rpc/{ggml-rpc,log,transport}.cpp \
  -L"$libraries" -lggml-base -Wl,-rpath,"$libraries" -o "$peers/libggml-rpc.so"

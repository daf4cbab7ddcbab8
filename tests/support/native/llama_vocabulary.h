// Stands in for llama.cpp's model loader, so that its tokenizers build without the rest of it.
// tests/check_gguf_vocabularies.py compiles it under the name of that loader's header.
#pragma once

#include <set>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "gguf.h"
#include "llama-arch.h"

struct llama_model_loader {
  gguf_context* metadata;

  template <typename T>
  bool get_key(llm_kv name, T& value, bool = true) {
    const int64_t key = gguf_find_key(metadata, LLM_KV(LLM_ARCH_LLAMA)(name).c_str());
    if (key < 0) return false;
    if constexpr (std::is_same_v<T, std::string>) {
      value = gguf_get_val_str(metadata, key);
    } else {
      value = *static_cast<const T*>(gguf_get_val_data(metadata, key));
    }
    return true;
  }
};

extern "C" LLAMA_API llama_vocab* open_vocabulary(const char* path) {
  llama_model_loader loader{gguf_init_from_file(path, {true, nullptr})};
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  auto* vocabulary = new llama_vocab;
  vocabulary->load(loader, LLM_KV(LLM_ARCH_LLAMA));
  gguf_free(loader.metadata);
  return vocabulary;
}

extern "C" LLAMA_API void close_vocabulary(llama_vocab* vocabulary) { delete vocabulary; }

// llama.cpp as the reference for GGUF files.
//   llama_logits FILE OUT ID...      writes float32 logits for each of the tokens
//   llama_logits --quantize FILE OUT TYPE   does what llama-quantize does, for a llama_ftype
#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

int main(int count, char** arguments) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
  if (std::string(arguments[1]) == "--quantize") {
    auto options = llama_model_quantize_default_params();
    options.ftype = llama_ftype(std::atoi(arguments[4]));
    options.allow_requantize = true;
    options.nthread = 1;
    return llama_model_quantize(arguments[2], arguments[3], &options);
  }
  std::vector<llama_token> ids;
  for (int i = 3; i < count; ++i) ids.push_back(std::atoi(arguments[i]));
  auto placing = llama_model_default_params();
  placing.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(arguments[1], placing);
  if (!model) return 1;
  auto options = llama_context_default_params();
  options.n_ctx = options.n_batch = ids.size() + 32;
  options.n_threads = options.n_threads_batch = 1;
  options.type_k = options.type_v = GGML_TYPE_F32;
  // Flash attention rounds more, but MiniMax-M3's attention is sparse only with it.
  char name[64];
  llama_model_meta_val_str(model, "general.architecture", name, sizeof name);
  options.flash_attn_type = std::string(name) == "minimax-m3" ? LLAMA_FLASH_ATTN_TYPE_ENABLED
                                                              : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;
  std::vector<int8_t> wanted(ids.size(), 1);
  llama_batch batch = llama_batch_get_one(ids.data(), ids.size());
  batch.logits = wanted.data();
  if (llama_decode(context, batch)) return 1;
  const size_t values = ids.size() * llama_vocab_n_tokens(llama_model_get_vocab(model));
  FILE* out = std::fopen(arguments[2], "wb");
  return std::fwrite(llama_get_logits(context), 4, values, out) != values || std::fclose(out);
}

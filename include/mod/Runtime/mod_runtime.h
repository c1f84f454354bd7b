/* The C API of a model that mod-compile built.
 *
 * A model is immutable, and threads may share it. A session holds a workspace
 * and worker threads, and serves one caller at a time. A function that fails
 * returns a status other than MOD_OK, and mod_last_error() then says why.
 */

#ifndef MOD_RUNTIME_H
#define MOD_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to this API. */
#define MOD_API_VERSION 1
#define MOD_API __attribute__((visibility("default")))

/* NOLINTBEGIN: this is C, with C's names and idioms. */

typedef enum mod_status {
  MOD_OK = 0,
  /* A tensor's type, shape or indices do not suit the model. */
  MOD_INVALID_ARGUMENT = 1,
  /* The weights file is missing, damaged, or another library's. */
  MOD_BAD_WEIGHTS = 2,
  MOD_OUT_OF_MEMORY = 3,
  /* This machine cannot run the library's target. */
  MOD_UNSUPPORTED_DEVICE = 4,
  MOD_DEVICE_ERROR = 5
} mod_status;

/* ONNX's numbers. A MOD_BOOL is one byte. */
typedef enum mod_dtype {
  /* No tensor; see mod_session_append. */
  MOD_LEFT_OUT = 0,
  MOD_F32 = 1,
  MOD_U8 = 2,
  MOD_I8 = 3,
  MOD_I16 = 5,
  MOD_I32 = 6,
  MOD_I64 = 7,
  MOD_BOOL = 9,
  MOD_F16 = 10,
  MOD_F64 = 11,
  MOD_BF16 = 16
} mod_dtype;

typedef enum mod_memory { MOD_HOST = 0, MOD_DEVICE = 1 } mod_memory;

/* The caller's data, contiguous and in row-major order. */
typedef struct mod_tensor {
  void *data;
  mod_dtype dtype;
  int32_t rank;
  const int64_t *shape;
  mod_memory memory;
} mod_tensor;

/* An input or an output of a model. */
typedef struct mod_port {
  const char *name;
  mod_dtype dtype;
  int32_t rank;
  /* -1 where the size varies from run to run. */
  const int64_t *shape;
} mod_port;

/* What the compiler found out about an input. */
typedef struct mod_input_info {
  /* As mod-opt --mod-describe says: "tokens", "mask", "positions" and so on.
   * It is empty in a library that trains. */
  const char *role;
  /* Whether decoding takes it once a sequence; see mod_session_set_source. */
  int32_t is_source;
  /* Each axis's size, such as "batch" or "512". Equal ones must agree. */
  const char *const *axes;
} mod_input_info;

/* One function of a library. Most have one, named "run". */
typedef struct mod_entry {
  const char *name;
  const mod_port *inputs, *outputs;
  size_t input_count, output_count;
} mod_entry;

/* One launch, summed over the runs since profiling was turned on. */
typedef struct mod_launch_profile {
  const char *kernel;
  /* The ONNX node that it computes. */
  const char *label;
  double seconds;
  /* The multiply-adds of a matmul or an attention, the rows of anything else.
   * A GPU does not count them. */
  int64_t work;
} mod_launch_profile;

typedef struct mod_program mod_program;
typedef struct mod_model mod_model;
typedef struct mod_session mod_session;

MOD_API int32_t mod_api_version(void);
/* The calling thread's last failure. */
MOD_API const char *mod_last_error(void);

/* The library's program. F.h also declares it as F_program(), for linking
 * several libraries into one executable. */
MOD_API const mod_program *mod_get_program(void);

/* The cores that this process may use, within any container's CPU quota. */
MOD_API int32_t mod_count_cores(void);

/* A null `weights_path` means the library's own path plus ".weights", or else
 * that of the file to which it is a link. */
MOD_API mod_status mod_model_load(const mod_program *program,
                                  const char *weights_path, mod_model **model);
/* Free its sessions first. */
MOD_API void mod_model_free(mod_model *model);
/* The kernels that run here: avx2, avx512, sm_80 or sm_90a. */
MOD_API const char *mod_model_target(const mod_model *model);
/* The arrays live as long as the model. The ports are the first entry's. */
MOD_API const mod_entry *mod_model_entries(const mod_model *model,
                                           size_t *count);
MOD_API const mod_port *mod_model_inputs(const mod_model *model, size_t *count);
MOD_API const mod_port *mod_model_outputs(const mod_model *model,
                                          size_t *count);
/* For one of mod_model_inputs; null past the last. */
MOD_API const mod_input_info *mod_model_input_info(const mod_model *model,
                                                   size_t input);
/* If the ONNX file gives the input of this name a default, points `value` at
 * it, to be passed as any other tensor, and returns 1. Otherwise returns 0. */
MOD_API int32_t mod_model_default(const mod_model *model, const char *input,
                                  mod_tensor *value);

/* 0 threads means one per available core. Results do not depend on the number.
 */
MOD_API mod_status mod_session_create(const mod_model *model, int32_t threads,
                                      mod_session **session);
MOD_API void mod_session_free(mod_session *session);
/* Chooses the entry that later calls run; at first it is the model's first.
 * This starts a profile afresh. */
MOD_API mod_status mod_session_set_entry(mod_session *session,
                                         const char *name);

/* `inputs` and `outputs` have one tensor per port, in order. */
MOD_API mod_status mod_session_output_shape(mod_session *session,
                                            const mod_tensor *inputs,
                                            size_t output, int64_t *shape);
/* Allocates only if it needs more workspace than any run before. No output may
 * overlap another tensor. After a failure the outputs hold no result. */
MOD_API mod_status mod_session_run(mod_session *session,
                                   const mod_tensor *inputs,
                                   const mod_tensor *outputs);
MOD_API size_t mod_session_workspace_bytes(const mod_session *session);

/* On a GPU, runs go to this CUstream or cudaStream_t; null is the default
 * stream. It must exist during each call that runs or waits. A run follows the
 * one before, even if that one's stream has been destroyed. */
MOD_API mod_status mod_session_set_stream(mod_session *session, void *stream);
/* A run whose tensors are all MOD_DEVICE returns as soon as it is queued. This
 * waits for such runs, and reports an index that was out of range in any. */
MOD_API mod_status mod_session_synchronize(mod_session *session);
/* Runs, and then times each kernel's variants on this GPU and these inputs. The
 * fastest serve this session and later ones, for inputs of these sizes. They
 * are kept beside the weights, in F.so.tuning. No result changes. */
MOD_API mod_status mod_session_tune(mod_session *session,
                                    const mod_tensor *inputs,
                                    const mod_tensor *outputs);

/* Decoding, for a library that was compiled with --decode. A session holds any
 * number of sequences. They are numbered from 0, and empty until they are fed.
 */

/* Feeds each of `sequences` its next tokens; null means 0, 1, 2 and so on. The
 * inputs are the model's own, batch x new tokens x ..., in host memory. The
 * outputs are batch x wanted x ..., for that many of the last new tokens; only
 * those are computed. After a failure, the sequences are as they were.
 *
 * A mod_tensor of all zeros leaves an input out. A mask is then ones, positions
 * count the real tokens, token types are 0, and the source stays what it was.
 * A source that is given is computed again only if it has changed. */
MOD_API mod_status mod_session_append(mod_session *session,
                                      const int32_t *sequences,
                                      const mod_tensor *inputs,
                                      const mod_tensor *outputs);
/* Computes cross-attention's keys and values for a sequence, and forgets its
 * tokens, unless it has this source already. Of `inputs`, only those that are
 * is_source are read, each as a batch of 1. A mask may be left out. */
MOD_API mod_status mod_session_set_source(mod_session *session,
                                          int32_t sequence,
                                          const mod_tensor *inputs);
/* Forgets all but the first `length` tokens of a sequence, and at 0 its source
 * too. Under a window of keys, only the last 16 are sure to be forgettable. */
MOD_API mod_status mod_session_rewind(mod_session *session, int32_t sequence,
                                      int64_t length);
/* Forgets every sequence, and frees the caches. */
MOD_API void mod_session_reset(mod_session *session);
MOD_API int64_t mod_session_length(const mod_session *session,
                                   int32_t sequence);
/* The memory that holds keys and values, with its room to grow. */
MOD_API size_t mod_session_cache_bytes(const mod_session *session);
/* The label of a router, such as "3" or "3.mlp"; null past the last. */
MOD_API const char *mod_model_router(const mod_model *model, size_t router);
/* The positions that a router has selected, in order. The array lasts until the
 * sequence changes. */
MOD_API const int64_t *mod_session_taken(const mod_session *session,
                                         int32_t sequence, size_t router,
                                         size_t *count);

/* All zeros but `max_new_tokens` is greedy. */
typedef struct mod_sampling {
  int64_t max_new_tokens;
  /* 0 takes the likeliest token. */
  float temperature;
  /* Draw from the k likeliest tokens, and then from the fewest of those that
   * make up a share p of their probability. 0 turns either off. */
  int32_t top_k;
  float top_p;
  /* Sequence i draws what it would alone under seed + i. */
  uint64_t seed;
  /* A sequence ends once it has given one of these. */
  const int64_t *stop_tokens;
  size_t stop_count;
} mod_sampling;

/* Further rules, as transformers defines them. All zeros is none. */
typedef struct mod_filters {
  /* Divides the positive logits, and multiplies the negative ones, of the
   * tokens that the prompt or its continuation holds. */
  float repetition_penalty;
  /* After top-p, drops the tokens below this share of the likeliest's
   * probability. */
  float min_p;
  /* Tokens that are never chosen, and that are not chosen first. */
  const int64_t *suppress_tokens, *begin_suppress_tokens;
  size_t suppress_count, begin_suppress_count;
} mod_filters;

/* Takes each token as it is chosen. Returns 0, or else ends that sequence. */
typedef int32_t (*mod_token_handler)(void *context, int32_t sequence,
                                     int64_t token);

/* The input "mod.controls" that generating supplies, if the model has it: a
 * capacity and a threshold for each of its rows. At first they are 1 and 0. */
MOD_API mod_status mod_session_set_controls(mod_session *session,
                                            const float *controls);

/* Resets the session, and continues `count` prompts of any lengths, each from
 * position 0. The model's first output must be its logits. A sequence's last
 * token is handed over but not fed. A request that could pass the model's last
 * position is refused at once, and logits that hold NaN end it. */
MOD_API mod_status mod_session_generate(mod_session *session,
                                        const int64_t *const *prompts,
                                        const size_t *lengths, size_t count,
                                        const mod_sampling *sampling,
                                        mod_token_handler handler,
                                        void *context);

/* The same without the reset. Sequence i keeps its source, and those of its
 * tokens with which prompt i begins, so that only the rest is fed. `filters`
 * may be null. */
MOD_API mod_status mod_session_continue(
    mod_session *session, const int64_t *const *prompts, const size_t *lengths,
    size_t count, const mod_sampling *sampling, const mod_filters *filters,
    mod_token_handler handler, void *context);

MOD_API void mod_session_set_profiling(mod_session *session, int32_t enabled);
MOD_API const mod_launch_profile *
mod_session_profile(const mod_session *session, size_t *count);

/* NOLINTEND */

#ifdef __cplusplus
}
#endif

#endif /* MOD_RUNTIME_H */

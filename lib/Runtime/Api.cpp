//===- Api.cpp - The C API ------------------------------------------------===//

#include "Cores.h"
#include "Generate.h"

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <unistd.h>

using namespace mod::runtime;

// NOLINTBEGIN(readability-identifier-naming)
struct mod_model : Model {
  using Model::Model;
};
struct mod_session : Session {
  using Session::Session;
  Decoder decoder{*this};
  std::vector<float> controls;
};
// NOLINTEND(readability-identifier-naming)

static constexpr int32_t mostThreads = 1024;
static thread_local char lastError[1024];

/// Runs `action` unless a pointer that it needs is null, and reports what it
/// throws.
template <typename Action>
static mod_status guard(bool hasArguments, Action action) {
  auto report = [](mod_status status, const char *message) {
    std::snprintf(lastError, sizeof lastError, "%s", message);
    return status;
  };
  if (!hasArguments)
    return report(MOD_INVALID_ARGUMENT, "an argument is null");
  try {
    action();
    return MOD_OK;
  } catch (const Failure &failure) {
    return report(failure.status, failure.message.c_str());
  } catch (const std::exception &error) { // No memory, or no more threads.
    return report(MOD_OUT_OF_MEMORY, error.what());
  }
}

static std::string getDefaultWeightsPath(const mod_program *program) {
  Dl_info info;
  if (!dladdr(program, &info))
    fail(MOD_BAD_WEIGHTS,
         "cannot find the library's path; pass its weights' path");
  std::string beside = std::string(info.dli_fname) + ".weights";
  std::array<char, PATH_MAX> target{};
  return access(beside.c_str(), F_OK) != 0 &&
                 realpath(info.dli_fname, target.data())
             ? std::string(target.data()) + ".weights"
             : beside;
}

template <typename T>
static const T *expose(const std::vector<T> &array, size_t *count) {
  *count = array.size();
  return array.data();
}

int32_t mod_api_version() { return MOD_API_VERSION; }

const char *mod_last_error() { return lastError; }

int32_t mod_count_cores() { return countCores(); }

mod_status mod_model_load(const mod_program *program, const char *path,
                          mod_model **model) {
  return guard(program && model, [&] {
    *model = new mod_model(*reinterpret_cast<const Library *>(program),
                           path ? path : getDefaultWeightsPath(program));
  });
}

void mod_model_free(mod_model *model) { delete model; }

const char *mod_model_target(const mod_model *model) {
  const char *picked = model->device->findTarget();
  return picked ? picked : model->program.target.c_str();
}

const mod_entry *mod_model_entries(const mod_model *model, size_t *count) {
  return expose(model->entries, count);
}

const mod_port *mod_model_inputs(const mod_model *model, size_t *count) {
  *count = model->entries[0].input_count;
  return model->entries[0].inputs;
}

const mod_input_info *mod_model_input_info(const mod_model *model,
                                           size_t input) {
  return input < model->inputInfos.size() ? &model->inputInfos[input] : nullptr;
}

int32_t mod_model_default(const mod_model *model, const char *input,
                          mod_tensor *value) {
  std::optional<mod_tensor> found = findDefault(model->program, input);
  if (found)
    *value = *found;
  return found.has_value();
}

const mod_port *mod_model_outputs(const mod_model *model, size_t *count) {
  *count = model->entries[0].output_count;
  return model->entries[0].outputs;
}

mod_status mod_session_create(const mod_model *model, int32_t threads,
                              mod_session **session) {
  return guard(model && session, [&] {
    if (threads < 0 || threads > mostThreads)
      fail(MOD_INVALID_ARGUMENT, "expected 0 to ", mostThreads,
           " threads, got ", threads);
    *session = new mod_session(*model, threads);
  });
}

void mod_session_free(mod_session *session) { delete session; }

mod_status mod_session_set_entry(mod_session *session, const char *name) {
  return guard(session && name, [&] { session->setEntry(name); });
}

mod_status mod_session_output_shape(mod_session *session,
                                    const mod_tensor *inputs, size_t output,
                                    int64_t *shape) {
  return guard(session,
               [&] { session->getOutputShape(inputs, output, shape); });
}

mod_status mod_session_run(mod_session *session, const mod_tensor *inputs,
                           const mod_tensor *outputs) {
  return guard(session, [&] { session->run(inputs, outputs); });
}

mod_status mod_session_tune(mod_session *session, const mod_tensor *inputs,
                            const mod_tensor *outputs) {
  return guard(session, [&] { session->tune(inputs, outputs); });
}

mod_status mod_session_set_stream(mod_session *session, void *stream) {
  return guard(session, [&] { session->executor->setStream(stream); });
}

mod_status mod_session_synchronize(mod_session *session) {
  return guard(session, [&] { session->synchronize(); });
}

size_t mod_session_workspace_bytes(const mod_session *session) {
  return session->executor->getWorkspaceBytes();
}

mod_status mod_session_append(mod_session *session, const int32_t *sequences,
                              const mod_tensor *inputs,
                              const mod_tensor *outputs) {
  return guard(session && inputs && outputs,
               [&] { session->decoder.append(sequences, inputs, outputs); });
}

mod_status mod_session_set_source(mod_session *session, int32_t sequence,
                                  const mod_tensor *inputs) {
  return guard(session && inputs,
               [&] { session->decoder.setSource(sequence, inputs); });
}

mod_status mod_session_rewind(mod_session *session, int32_t sequence,
                              int64_t length) {
  return guard(session, [&] { session->decoder.rewind(sequence, length); });
}

void mod_session_reset(mod_session *session) { session->decoder.reset(); }

int64_t mod_session_length(const mod_session *session, int32_t sequence) {
  return session->decoder.getLength(sequence);
}

size_t mod_session_cache_bytes(const mod_session *session) {
  return session->decoder.getCacheBytes();
}

const char *mod_model_router(const mod_model *model, size_t router) {
  const std::vector<std::string> &labels = model->program.decoding.routers;
  return router < labels.size() ? labels[router].c_str() : nullptr;
}

const int64_t *mod_session_taken(const mod_session *session, int32_t sequence,
                                 size_t router, size_t *count) {
  std::span<const int64_t> taken = session->decoder.getTaken(sequence, router);
  *count = taken.size();
  return taken.data();
}

mod_status mod_session_set_controls(mod_session *session,
                                    const float *controls) {
  return guard(session && controls, [&] {
    const Entry &model = session->program.entries[0];
    for (const Tensor &port : model.inputs)
      if (int64_t count = countControls(model, port))
        return session->controls.assign(controls, controls + count);
    fail(MOD_INVALID_ARGUMENT,
         "the model has no controls; use --mod-add-controls");
  });
}

static mod_status
generateFor(mod_session *session, const int64_t *const *prompts,
            const size_t *lengths, size_t count, const mod_sampling *sampling,
            const mod_filters &filters, mod_token_handler handler,
            void *context, bool resets) {
  bool hasArguments =
      session && prompts && lengths && sampling && handler &&
      (sampling->stop_tokens || !sampling->stop_count) &&
      (filters.suppress_tokens || !filters.suppress_count) &&
      (filters.begin_suppress_tokens || !filters.begin_suppress_count);
  return guard(hasArguments, [&] {
    Request request{{}, *sampling, filters, session->controls, resets};
    for (size_t i = 0; i < count; ++i)
      request.prompts.emplace_back(prompts[i], lengths[i]);
    generate(session->decoder, request, [&](int32_t sequence, int64_t token) {
      return handler(context, sequence, token) == 0;
    });
  });
}

mod_status mod_session_generate(mod_session *session,
                                const int64_t *const *prompts,
                                const size_t *lengths, size_t count,
                                const mod_sampling *sampling,
                                mod_token_handler handler, void *context) {
  return generateFor(session, prompts, lengths, count, sampling, {}, handler,
                     context, /*resets=*/true);
}

mod_status mod_session_continue(mod_session *session,
                                const int64_t *const *prompts,
                                const size_t *lengths, size_t count,
                                const mod_sampling *sampling,
                                const mod_filters *filters,
                                mod_token_handler handler, void *context) {
  return generateFor(session, prompts, lengths, count, sampling,
                     filters ? *filters : mod_filters(), handler, context,
                     /*resets=*/false);
}

void mod_session_set_profiling(mod_session *session, int32_t enabled) {
  guard(session, [&] { session->setProfiling(enabled); });
}

const mod_launch_profile *mod_session_profile(const mod_session *session,
                                              size_t *count) {
  return expose(session->profile, count);
}

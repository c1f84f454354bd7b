/* Checks the C API's statuses, and that a warm run allocates nothing. */

#ifndef MOD_RUNTIME_H
#include "model.h"
#endif

#include "allocations.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

/* NOLINTNEXTLINE: this is the generated header's name. */
const mod_program *model_program(void);

int main(void) {
  mod_model *model = NULL;
  mod_session *session = NULL;
  assert(mod_api_version() == MOD_API_VERSION);
  assert(mod_model_load(NULL, NULL, &model) == MOD_INVALID_ARGUMENT);
  assert(mod_model_load(model_program(), "model.h", &model) == MOD_BAD_WEIGHTS);
  assert(strstr(mod_last_error(), "model.h is not a library's weights file"));
  assert(mod_model_load(model_program(), NULL, &model) == MOD_OK);
  assert(mod_session_create(model, 2, &session) == MOD_OK);

  size_t count = 0;
  const mod_port *port = mod_model_outputs(model, &count);
  assert(count == 1 && strcmp(port->name, "output") == 0 &&
         port->dtype == MOD_F32);
  assert(port->rank == 3 && port->shape[1] == -1 && port->shape[2] == 64);

  int64_t ones[] = {1, 1, 1}, shape[] = {1, 3, 64};
  float values[3 * 64];
  mod_tensor inputs[] = {{ones, MOD_I64, 2, shape, MOD_HOST},
                         {ones, MOD_I64, 2, shape, MOD_HOST}};
  mod_tensor output = {values, MOD_F32, 3, shape, MOD_HOST};
  assert(mod_session_run(session, inputs, &output) == MOD_OK);
  int before = allocations;
  size_t workspace = mod_session_workspace_bytes(session);
  assert(before > 0 && mod_session_run(session, inputs, &output) == MOD_OK);
  assert(allocations == before &&
         mod_session_workspace_bytes(session) == workspace);

  assert(mod_session_output_shape(session, inputs, 1, shape) ==
         MOD_INVALID_ARGUMENT);
  assert(mod_session_run(session, NULL, &output) == MOD_INVALID_ARGUMENT);
  shape[2] = 63;
  assert(mod_session_run(session, inputs, &output) == MOD_INVALID_ARGUMENT);
  assert(strstr(mod_last_error(), "output 'output': expected shape"));
  shape[2] = 64;
  inputs[1].data = NULL;
  assert(mod_session_run(session, inputs, &output) == MOD_INVALID_ARGUMENT);
  inputs[1] = inputs[0];
  inputs[1].memory = MOD_DEVICE;
  assert(mod_session_run(session, inputs, &output) == MOD_INVALID_ARGUMENT);

  mod_session_free(session);
  mod_model_free(model);
  puts("passed");
  return 0;
}

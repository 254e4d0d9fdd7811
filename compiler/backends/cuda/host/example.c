/* example FOLDER INPUT... OUTPUT...   Runs the model once. Each file holds a tensor's raw bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "accc_model.h"

static void require(int condition, const char *what, const char *why) {
  if (condition) return;
  fprintf(stderr, "example: %s: %s\n", what, why);
  exit(1);
}

int main(int argc, char **argv) {
  const int inputs = accc_input_count, count = inputs + accc_output_count;
  require(argc == 2 + count, "usage", "give the folder, and a file for each input and output");
  accc_model *model;
  require(!accc_create(argv[1], &model), "loading", accc_error());

  /* Managed memory keeps the example short. Any device address will do. */
  void **tensors = calloc(count + 1, sizeof *tensors);
  require(tensors != NULL, "starting", "out of memory");
  for (int i = 0; i < count; ++i) {
    const accc_tensor *tensor = i < inputs ? &accc_inputs[i] : &accc_outputs[i - inputs];
    CUdeviceptr address;
    require(!cuMemAllocManaged(&address, tensor->bytes + 1, CU_MEM_ATTACH_GLOBAL), tensor->name,
            "out of memory");
    tensors[i] = (void *)(uintptr_t)address;
    if (i >= inputs) continue;
    FILE *file = fopen(argv[2 + i], "rb");
    require(file && fread(tensors[i], 1, tensor->bytes + 1, file) == tensor->bytes, argv[2 + i],
            "it is missing, or has not the input's size");
    fclose(file);
  }

  require(!accc_run(model, (const void *const *)tensors, tensors + inputs, NULL), "running",
          accc_error());
  require(!cuStreamSynchronize(NULL), "running", "a kernel failed");

  for (int i = inputs; i < count; ++i) {
    const size_t bytes = accc_outputs[i - inputs].bytes;
    FILE *file = fopen(argv[2 + i], "wb");
    require(file && fwrite(tensors[i], 1, bytes, file) == bytes && !fclose(file), argv[2 + i],
            "it cannot be written");
  }
  for (int i = 0; i < count; ++i) cuMemFree((CUdeviceptr)(uintptr_t)tensors[i]);
  free(tensors);
  accc_destroy(model);
  return 0;
}

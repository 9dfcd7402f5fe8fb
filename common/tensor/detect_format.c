/* Detects file formats that are mistaken for safetensors. */
#include "common/tensor/header.h"

#include "common/alloc.h"

#include <string.h>

#define PYTORCH_ADVICE                                                                             \
    "convert it in Python: fedmq.save(torch.load(PATH, weights_only=True), "                       \
    "\"model.safetensors\")"

#define KERAS_ADVICE                                                                               \
    "load it into its model in Python, and convert that: "                                         \
    "fedmq.save(fedmq.flower.to_params(model.get_weights()), \"model.safetensors\")"

#define ZIP "PK\3\4"

/* The first match applies. */
static const struct {
    const char *magic, *substring, *description;
} formats[] = {
    {"", "version https://git-lfs",
     "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"},
    {"\x89HDF\r\n\x1A\n", "", "this is HDF5, not safetensors; if Keras saved it, " KERAS_ADVICE},
    {ZIP, "keras_version", "this is a Keras archive, not safetensors; " KERAS_ADVICE},
    {"GGUF", "",
     "this is GGUF, not safetensors; use the safetensors files from which it was converted"},
    {ZIP, "arr_0.npy",
     "this is a NumPy .npz archive of unnamed arrays, not safetensors; convert it in Python: "
     "fedmq.save(fedmq.flower.to_params(list(numpy.load(PATH).values())), \"model.safetensors\")"},
    {ZIP, ".npy",
     "this is a NumPy .npz archive, not safetensors; convert it in Python: "
     "fedmq.save(dict(numpy.load(PATH)), \"model.safetensors\")"},
    {ZIP, ".pkl", "this is a PyTorch pickle, not safetensors; " PYTORCH_ADVICE},
    {ZIP, "",
     "this is a zip archive, not safetensors; unpack it, or load it with the program that made it "
     "and save its tensors with the safetensors package"},
    {"\x93NUMPY", "",
     "this is a NumPy .npy array, not safetensors; convert it in Python: "
     "fedmq.save({\"name\": numpy.load(PATH)}, \"model.safetensors\")"},
};

const char *fedmq_describe_file_format(const char *prefix, size_t bytes)
{
    for (auto format = formats; format < formats + FEDMQ_COUNT(formats); format++)
        if (memmem(prefix, bytes, format->magic, strlen(format->magic)) == prefix &&
            memmem(prefix, bytes, format->substring, strlen(format->substring)))
            return format->description;
    /* The opcode PROTO, a version from 2 to 5, and another opcode. */
    if (bytes > 2 && prefix[0] == '\x80' && prefix[1] >= 2 && prefix[1] <= 5 && prefix[2] != 0)
        return "this is a Python pickle, not safetensors; if PyTorch saved it, " PYTORCH_ADVICE;
    return nullptr;
}

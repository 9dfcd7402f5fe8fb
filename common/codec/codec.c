#include "common/codec/codec.h"

#include <string.h>

#define CODEC(file) extern const fedmq_codec_t fedmq_codec_##file;
FEDMQ_CODECS
#undef CODEC

bool fedmq_find_codec(const char *name, const fedmq_codec_t **codec, fedmq_error_t *err)
{
#define CODEC(file) &fedmq_codec_##file,
    static const fedmq_codec_t *const codecs[] = {FEDMQ_CODECS nullptr};
#undef CODEC
    size_t index = 0;
    while (codecs[index] && strcmp(name, codecs[index]->name) != 0)
        index++;
    *codec = codecs[index];
#define CODEC(file) ", " #file
    return *codec || strcmp(name, "none") == 0 ||
           fedmq_reject(err, "\"%.80s\" is not one of none" FEDMQ_CODECS, name);
}

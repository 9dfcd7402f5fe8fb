#include "common/codec/quantizer.h"

const fedmq_codec_t fedmq_codec_bf16 = {"bf16", FEDMQ_QUANTIZER(FEDMQ_BF16)};

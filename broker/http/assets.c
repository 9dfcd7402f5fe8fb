#include "broker/http/internal.h"
#include "common/alloc.h"

#include <string.h>

static const unsigned char index_html[] = {
#embed "dashboard/index.html" suffix(, 0)
};
static const unsigned char icon_svg[] = {
#embed "dashboard/icon.svg" suffix(, 0)
};
static const unsigned char style_css[] = {
#embed "dashboard/style.css" suffix(, 0)
};
static const unsigned char main_js[] = {
#embed "dashboard/main.js" suffix(, 0)
};
static const unsigned char rendering_js[] = {
#embed "dashboard/rendering.js" suffix(, 0)
};
static const unsigned char charts_js[] = {
#embed "dashboard/charts.js" suffix(, 0)
};
static const unsigned char timeline_js[] = {
#embed "dashboard/timeline.js" suffix(, 0)
};

static constexpr char JAVASCRIPT_TYPE[] = "text/javascript; charset=utf-8";

static const fedmq_asset_t assets[] = {
    {"/", "text/html; charset=utf-8", (const char *)index_html},
    {"/icon.svg", "image/svg+xml", (const char *)icon_svg},
    {"/style.css", "text/css; charset=utf-8", (const char *)style_css},
    {"/main.js", JAVASCRIPT_TYPE, (const char *)main_js},
    {"/rendering.js", JAVASCRIPT_TYPE, (const char *)rendering_js},
    {"/charts.js", JAVASCRIPT_TYPE, (const char *)charts_js},
    {"/timeline.js", JAVASCRIPT_TYPE, (const char *)timeline_js},
};

const fedmq_asset_t *fedmq_asset_find(const char *path)
{
    for (size_t i = 0; i < FEDMQ_COUNT(assets); i++)
        if (strcmp(assets[i].path, path) == 0)
            return &assets[i];
    return nullptr;
}

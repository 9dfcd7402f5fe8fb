#include "tunnel/http_request.h"

#include "common/alloc.h"
#include "common/socks.h"
#include "common/text.h"

#include <inttypes.h>
#include <pthread.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

enum {
    CONNECT_SECONDS = 15,
    STALL_SECONDS = 45, /* the broker responds within 20 s, even without data */
    BUFFER_BYTES = 256 << 10,
};

static void init_libcurl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

CURLM *fedmq_create_curl_multi(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_libcurl);
    return curl_multi_init();
}

static bool is_response_to_request(const fedmq_http_request_t *self)
{
    const fedmq_header_t *request = &self->header, *response = &self->response.header;
    return response->reply && response->verb == request->verb &&
           response->sequence == request->sequence &&
           (request->verb == FEDMQ_VERB_OPEN ||
            memcmp(response->id, request->id, sizeof request->id) == 0);
}

const fedmq_segment_t *fedmq_http_request_get_prefix(const fedmq_http_request_t *self)
{
    bool is_valid = self->response.state <= FEDMQ_PACKET_COMPLETE && is_response_to_request(self);
    return is_valid && self->response.header.bytes > 0 ? self->response.segment : nullptr;
}

static size_t on_data(char *bytes, size_t, size_t count, void *user)
{
    fedmq_http_request_t *self = user;
    fedmq_packet_feed(&self->response, bytes, count, nullptr, nullptr);
    if (fedmq_http_request_get_prefix(self))
        self->received_bytes += count;
    return self->response.state > FEDMQ_PACKET_COMPLETE ? 0 : count;
}

/* nullptr if there is none. libcurl's default is a path on its build machine, and a wheel runs on
 * other distributions. */
static const char *find_ca_bundle(void)
{
    static const char *const variables[] = {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE",
                                            "SSL_CERT_FILE"};
    for (size_t i = 0; i < FEDMQ_COUNT(variables); i++)
        if (fedmq_get_variable(variables[i]))
            return fedmq_get_variable(variables[i]);
    const char *const paths[] = {
        curl_version_info(CURLVERSION_NOW)->cainfo,
        "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch, Alpine */
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* RHEL, Fedora, Amazon Linux */
        "/etc/pki/tls/certs/ca-bundle.crt",                  /* their older path */
        "/etc/ssl/ca-bundle.pem",                            /* SUSE */
        "/etc/ssl/cert.pem",
    };
    for (size_t i = 0; i < FEDMQ_COUNT(paths); i++)
        if (paths[i] && access(paths[i], R_OK) == 0)
            return paths[i];
    return nullptr;
}

/* libcurl reads the proxy variables, but not the certificate variables. */
static void set_trusted_certificates(CURL *curl)
{
    const char *bundle = find_ca_bundle();
    curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, bundle);
    const char *directory = fedmq_get_variable("SSL_CERT_DIR");
    if (directory) {
        curl_easy_setopt(curl, CURLOPT_CAPATH, directory);
        curl_easy_setopt(curl, CURLOPT_PROXY_CAPATH, directory);
    }
}

/* Every libcurl percent-decodes this option, but only some decode PROXYUSERNAME and PROXYPASSWORD.
 */
static void set_proxy_login(CURL *curl, const fedmq_socks_t *socks)
{
    char *user = curl_easy_escape(curl, socks->user, 0);
    char *password = curl_easy_escape(curl, socks->password, 0);
    FEDMQ_AUTO_FREE char *login = fedmq_format("%s:%s", user, password);
    curl_easy_setopt(curl, CURLOPT_PROXYUSERPWD, login);
    curl_free(password);
    curl_free(user);
}

static bool use_socks(CURL *curl, fedmq_error_t *err)
{
    fedmq_socks_t socks;
    bool is_valid = fedmq_socks_from_environment(&socks, err);
    if (is_valid && socks.address.port) {
        FEDMQ_AUTO_FREE char *address = fedmq_address_format(&socks.address);
        curl_easy_setopt(curl, CURLOPT_PROXY, address);
        curl_easy_setopt(curl, CURLOPT_NOPROXY, ""); /* NO_PROXY is not for this proxy */
        curl_easy_setopt(curl, CURLOPT_PROXYTYPE, (long)CURLPROXY_SOCKS5_HOSTNAME);
    }
    if (is_valid && socks.user[0])
        set_proxy_login(curl, &socks);
    sodium_memzero(&socks, sizeof socks);
    return is_valid;
}

bool fedmq_http_request_open(fedmq_http_request_t *self, const fedmq_address_t *url,
                             fedmq_error_t *err)
{
    *self = (fedmq_http_request_t){.curl = curl_easy_init(), .url = fedmq_address_format(url)};
    CURL *curl = self->curl;
    if (!curl)
        return fedmq_fail(err, FEDMQ_SYSTEM, "cannot start libcurl");
    static const char *const fields[] = {"Content-Type: application/octet-stream",
                                         "Cache-Control: no-store", "Expect:"};
    for (size_t i = 0; i < FEDMQ_COUNT(fields); i++)
        self->fields = curl_slist_append(self->fields, fields[i]);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, self->fields);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "fedmq");
    /* HTTP/2 would put all requests behind one connection's window, and one lost packet. */
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L); /* closing does not wait for DNS */
#endif
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_UPLOAD_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, self->detail);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_data);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, self);
    curl_easy_setopt(curl, CURLOPT_PRIVATE, self);
    set_trusted_certificates(curl);
    return use_socks(curl, err);
}

void fedmq_http_request_close(fedmq_http_request_t *self)
{
    curl_easy_cleanup(self->curl);
    curl_slist_free_all(self->fields);
    fedmq_segment_release(&self->body);
    fedmq_segment_release(&self->response.segment);
    free(self->url);
}

void fedmq_http_request_prepare(fedmq_http_request_t *self)
{
    fedmq_segment_release(&self->response.segment);
    self->response = (fedmq_packet_t){};
    fedmq_segment_write_header(self->body, &self->header);
    /* Every URL is unique, in case a cache ignores Cache-Control. */
    uint64_t nonce;
    randombytes_buf(&nonce, sizeof nonce);
    FEDMQ_AUTO_FREE char *url = fedmq_format("%s/?%016" PRIx64, self->url, nonce);
    curl_easy_setopt(self->curl, CURLOPT_URL, url);
    curl_easy_setopt(self->curl, CURLOPT_POSTFIELDS, self->body->header);
    curl_easy_setopt(self->curl, CURLOPT_POSTFIELDSIZE,
                     (long)(FEDMQ_HEADER_BYTES + self->body->bytes));
}

static bool diagnose_status(long status, const char *peer, fedmq_error_t *err)
{
    static const struct {
        long first, last;
        fedmq_code_t code;
        const char *cause;
    } causes[] = {
        {300, 399, FEDMQ_INVALID,
         "the URL redirects; give the final URL, and check for a login page"},
        {401, 401, FEDMQ_DENIED, "the login is missing or wrong"},
        {403, 403, FEDMQ_INVALID, "requests to this URL are forbidden"},
        {404, 405, FEDMQ_INVALID, "no tunnel is there; check the URL's host name, port and path"},
        {407, 407, FEDMQ_DENIED,
         "the proxy login is missing or wrong; set https_proxy=http://USER:PASSWORD@HOST:PORT"},
        {408, 408, FEDMQ_UNREACHABLE, "the request timed out"},
        {413, 413, FEDMQ_INVALID,
         "the request is too large; the gateway must allow bodies of 1 MB"},
        {429, 429, FEDMQ_UNREACHABLE, "the request rate is limited"},
        {500, 599, FEDMQ_UNREACHABLE,
         "the tunnel is unreachable; is the broker running, with \"tunnel\" in broker.yaml?"},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(causes); i++)
        if (status >= causes[i].first && status <= causes[i].last)
            return fedmq_fail(err, causes[i].code, "%s answered HTTP %ld: %s", peer, status,
                              causes[i].cause);
    return fedmq_reject(err, "%s answered HTTP %ld; check the URL and its scheme", peer, status);
}

static bool diagnose_socks(const fedmq_http_request_t *self, fedmq_error_t *err)
{
    long cause = CURLPX_OK;
    curl_easy_getinfo(self->curl, CURLINFO_PROXY_ERROR, &cause);
    if (cause == CURLPX_USER_REJECTED || cause == CURLPX_NO_AUTH)
        return fedmq_fail(err, FEDMQ_DENIED, "the SOCKS proxy rejected the login, or requires one");
    return fedmq_fail(err, FEDMQ_UNREACHABLE,
                      "the SOCKS proxy cannot reach the tunnel, or does not speak SOCKS5");
}

/* `detail` is shown only for certificates. Elsewhere it can quote a proxy's URL and password. */
static bool diagnose_transfer(const fedmq_http_request_t *self, CURLcode result, fedmq_error_t *err)
{
    switch (result) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return fedmq_fail(err, FEDMQ_DENIED,
                          "cannot trust its certificate, or the proxy's (%.120s); SSL_CERT_FILE "
                          "can name a file with your company's CA",
                          self->detail);
    case CURLE_SSL_CONNECT_ERROR:
        return fedmq_fail(err, FEDMQ_UNREACHABLE,
                          "the TLS handshake failed; does the server speak https?");
    case CURLE_COULDNT_RESOLVE_PROXY:
        return fedmq_fail(err, FEDMQ_UNREACHABLE,
                          "the proxy's name is unknown, or its URL is malformed");
    case CURLE_COULDNT_RESOLVE_HOST:
        return fedmq_fail(err, FEDMQ_UNREACHABLE, "the name is unknown");
    case CURLE_COULDNT_CONNECT:
        return fedmq_fail(err, FEDMQ_UNREACHABLE,
                          "nothing is listening there, or at the proxy if there is one");
    case CURLE_PROXY:
        return diagnose_socks(self, err);
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_WEIRD_SERVER_REPLY:
        return fedmq_reject(err,
                            "the server does not speak HTTP; the tunnel has a port of its own");
    case CURLE_GOT_NOTHING:
    case CURLE_RECV_ERROR:
        return fedmq_fail(err, FEDMQ_UNREACHABLE,
                          "disconnected without a response: the server is restarting, or does not "
                          "speak HTTP on that port");
    default:
        return fedmq_fail(err, FEDMQ_UNREACHABLE, "the request failed: %s",
                          curl_easy_strerror(result));
    }
}

static bool check_response(const fedmq_http_request_t *self, fedmq_error_t *err)
{
    const fedmq_header_t *response = &self->response.header;
    if (self->response.state == FEDMQ_PACKET_OTHER_VERSION)
        return fedmq_fail(err, FEDMQ_DENIED,
                          "its tunnel has version %d, and this one version %d: upgrade the older",
                          response->version, FEDMQ_TUNNEL_VERSION);
    bool is_opening = self->header.verb == FEDMQ_VERB_OPEN;
    if (self->response.state != FEDMQ_PACKET_COMPLETE)
        return is_opening || self->response.state == FEDMQ_PACKET_BAD_MAGIC
                   ? fedmq_reject(err,
                                  "a page that is not a fedmq tunnel answered; check the URL, and "
                                  "whether a proxy shows a login page")
                   : fedmq_fail(err, FEDMQ_UNREACHABLE, "a response was corrupted in transit");
    if (!is_response_to_request(self))
        return fedmq_fail(
            err, FEDMQ_UNREACHABLE,
            "received the response to another request; a proxy must not cache this URL");
    return response->reply != FEDMQ_REPLY_BUSY ||
           fedmq_fail(err, FEDMQ_UNREACHABLE, "the broker's tunnel is overloaded");
}

bool fedmq_http_request_check(const fedmq_http_request_t *self, CURLcode result, fedmq_error_t *err)
{
    long status = 0, proxy_status = 0;
    curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(self->curl, CURLINFO_HTTP_CONNECTCODE, &proxy_status);
    if (result != CURLE_OK && proxy_status >= 300)
        return diagnose_status(proxy_status, "the proxy", err);
    if (status > 200)
        return diagnose_status(status, "the server or a gateway", err);
    if (result != CURLE_OK && result != CURLE_WRITE_ERROR) /* which on_data causes */
        return diagnose_transfer(self, result, err);
    return check_response(self, err);
}

uint64_t fedmq_http_request_get_transit_us(const fedmq_http_request_t *self)
{
    curl_off_t start_us = 0, end_us = 0;
    curl_easy_getinfo(self->curl, CURLINFO_PRETRANSFER_TIME_T, &start_us);
    curl_easy_getinfo(self->curl, CURLINFO_TOTAL_TIME_T, &end_us);
    return (uint64_t)FEDMQ_MAX(end_us - start_us - self->response.header.held_us, 0);
}

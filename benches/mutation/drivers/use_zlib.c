#include <sys/mman.h>
#include <unistd.h>

#include "sample.h"
#include "zlib.h"

static size_t pump(z_stream *stream, int (*step)(z_streamp, int), void *in, size_t size, void *out, size_t room) {
    stream->next_in = in;
    stream->next_out = out;
    for (int status = Z_OK; status == Z_OK;) {
        size_t left = size - stream->total_in, space = room - stream->total_out;
        stream->avail_in = left < 700 ? left : 700;
        stream->avail_out = space < 900 ? space : 900;
        status = step(stream, step == deflate && left <= 700 ? Z_FINISH : Z_NO_FLUSH);
    }
    return stream->total_out;
}

static void through_file(const char *input, size_t size) {
    char line[200];
    int fd = memfd_create("packed", 0);
    gzFile file = gzdopen(dup(fd), "wb");
    gzbuffer(file, 512);
    gzprintf(file, "%s\n", word());
    gzwrite(file, input, size);
    gzputc(file, '\n');
    gzclose(file);
    lseek(fd, 0, SEEK_SET);
    file = gzdopen(fd, "rb");
    gzbuffer(file, 512);
    gzungetc(gzgetc(file), file);
    gzgets(file, line, sizeof line);
    gzseek(file, 100, SEEK_CUR);
    while (gzread(file, line, sizeof line) > 0) fputc(line[0], stdout);
    gzclose(file);
}

int main(void) {
    for (int round = 0; round < 10; round++) {
        put_json(3);
        put_xml(3);
        char *input = take_text(0);
        size_t size = strlen(input), room = size * 2 + 200;
        unsigned char *packed = malloc(room), *plain = malloc(size);
        int bits = 9 + round % 7 + (round & 1) * 16;
        gz_header header = {.name = round & 2 ? (Bytef *)"name" : NULL}, seen = {0};
        z_stream first = {0}, stream = {0}, back = {0};
        deflateInit2(&first, round, Z_DEFLATED, bits, 1 + round % 8, round > 6 ? round - 6 : 0);
        if (round % 4 == 3) deflateSetHeader(&first, &header);
        deflateCopy(&stream, &first);
        deflateEnd(&first);
        size_t length = pump(&stream, deflate, input, size, packed, room);
        deflateEnd(&stream);
        if (round % 5 == 4) packed[length / 2] ^= 0x55;
        inflateInit2(&back, bits);
        if (round % 4 == 1) inflateGetHeader(&back, &seen);
        printf("%zu\n", pump(&back, inflate, packed, length, plain, size));
        inflateCopy(&first, &back);
        inflateEnd(&back);
        inflateEnd(&first);
        if (round % 3 == 0) through_file(input, size);
        free(plain);
        free(packed);
        free(input);
    }
}

/* A scratch arena is rewound while a counter in it is still in use, and its bytes are a tree's by then. */
#include "bug.h"

static _Alignas(16) char scratch[4096];
static size_t used;

APART void *take(size_t size) { return memset(scratch + (used += size) - size, 0, size); }

struct tree { struct tree *left, *right; long key; };

APART struct tree *insert(struct tree *tree, long key) {
    if (!tree) return (tree = take(sizeof *tree))->key = key, tree;
    if (key < tree->key) tree->left = insert(tree->left, key);
    else tree->right = insert(tree->right, key);
    return tree;
}

APART void note_progress(long *progress, long percent) {
    *progress = percent; /* @culprit */
}

APART long depth(struct tree *tree) { return tree ? 1 + depth(tree->left) + depth(tree->right) : 0; }

int main(void) {
    long *progress = take(sizeof *progress);
    used = 0;
    struct tree *root = NULL;
    for (long i = 0; i < 20; i++) root = insert(root, (i * 7 + 10) % 20);
    note_progress(progress, 75);
    return depth(root) != 20;
}

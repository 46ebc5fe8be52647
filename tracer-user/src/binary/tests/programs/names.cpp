// A method that is inlined into a template, which calls a lambda.
#include <cstdlib>

namespace db {
struct Table {
    __attribute__((always_inline)) void *grow(int rows) const { return std::malloc(rows); }
};

template <class Then> __attribute__((noipa)) void insert(const Table &table, int rows, Then then) {
    then(table.grow(rows));
}
} // namespace db

void *volatile kept;

void load(int rows, const char *) {
    db::insert(db::Table{}, rows, [](void *block) __attribute__((noipa)) { kept = block; });
}

int main(int count, char **arguments) { load(count, *arguments); }

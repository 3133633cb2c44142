#!/bin/sh
# Creates a small git history in which one commit adds a stray writer of `balance`, has
# `git bisect run` find that commit with tripline, and prints the commit's subject.
set -eu
repository=$(mktemp -d)
trap 'rm -rf "$repository"' EXIT
cd "$repository"
git init -q .
git config user.name tripline
git config user.email tripline@example.invalid

audit=''
for version in 1 2 3 4 5 6 7 8; do
    subject="Release $version"
    if [ "$version" = 5 ]; then
        audit='balance = 0;'
        subject='Reset the books in audit'
    fi
    cat >bank.c <<END
int balance, version = $version;
void deposit(int amount) { balance += amount; }
void audit(void) { $audit }
int main(void) { deposit(5); audit(); }
END
    git add bank.c
    git commit -q -m "$subject"
done

# After a hit tripline exits with 1, which git reads as "bad". If tripline itself fails, it exits with 125, for "skip".
git bisect start HEAD HEAD~7 >/dev/null
git bisect run sh -c 'cc -g -o bank bank.c && tripline watch balance --allow deposit --error-exitcode 1 -- ./bank' >/dev/null 2>&1
git log -1 --format=%s refs/bisect/bad

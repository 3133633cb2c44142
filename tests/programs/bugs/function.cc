// A formatted title runs over the std::function behind it.
#include "bug.h"
#include <functional>

struct Button {
    char title[16];
    std::function<int(int)> on_click;
};

APART void retitle(Button &button, const char *user, int unread) {
    sprintf(button.title, "%s has %d unread messages in all", user, unread); /* @culprit */
}

APART int click(Button &button) { return button.on_click(1) + 1; }

int main(int argc, char **) {
    auto button = new Button{"Inbox", [argc](int times) { return times - argc; }};
    click(*button);
    retitle(*button, "the administrator", 12);
    return click(*button);
}

#include "sample.h"
#include "tinyxml2.h"

using namespace tinyxml2;

static void edit(XMLDocument *document, XMLElement *element) {
    for (XMLElement *child = element->FirstChildElement(), *next; child; child = next) {
        next = child->NextSiblingElement();
        edit(document, child);
        if (!below(6)) element->DeleteChild(child);
        else if (!below(6)) element->InsertFirstChild(child);
    }
    printf("%d %d %d\n", element->IntAttribute("a1"), !element->GetText(), !element->Attribute("a2", "x"));
    printf("%d %d\n", !element->LastChildElement("absent"), !element->PreviousSiblingElement());
    element->SetAttribute("a0", word());
    element->SetAttribute("n", 2.5);
    element->DeleteAttribute(below(2) ? "a1" : "a0");
    if (!below(3)) element->SetText(word());
    if (!below(3)) element->SetName(word());
    XMLNode *note = below(2) ? element->InsertNewComment(word()) : element->InsertFirstChild(document->NewText("x"));
    element->InsertAfterChild(note, document->NewElement(word()));
}

int main() {
    XMLDocument *kept = new XMLDocument;
    for (int round = 0; round < 20; round++) {
        put("<?xml version=\"1.0\"?><!DOCTYPE sample>");
        put_xml(4);
        char *input = take_text(round);
        XMLDocument *document = new XMLDocument(true, round & 1 ? COLLAPSE_WHITESPACE : PRESERVE_WHITESPACE);
        if (document->Parse(input) != XML_SUCCESS) puts(document->ErrorStr());
        free(input);
        if (XMLElement *root = document->RootElement()) {
            edit(document, root);
            document->NewElement("unused");
            document->DeleteNode(document->NewComment(word()));
            document->DeepCopy(kept);
            printf("%d\n", root->ShallowEqual(kept->RootElement()));
        }
        delete document;
        XMLPrinter *printer = new XMLPrinter(nullptr, round & 2);
        kept->Print(printer);
        puts(printer->CStr());
        delete printer;
    }
    delete kept;
}

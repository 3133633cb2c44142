#include "expat.h"
#include "sample.h"

static void start(void *parser, const char *name, const char **attributes) {
    printf("<%s %lu", name, XML_GetCurrentLineNumber(parser));
    for (; *attributes; attributes += 2) printf(" %s=%s", attributes[0], attributes[1]);
}

static void name_only(void *parser, const char *name) { puts(name ? name : ""); }
static void two_names(void *parser, const char *one, const char *two) { printf("%s %s", one ?: "", two ?: ""); }
static void characters(void *parser, const char *bytes, int size) { fwrite(bytes, 1, size, stdout); }

static void declaration(void *parser, const char *name, XML_Content *model) {
    printf("%s %u\n", name, model->numchildren);
    XML_FreeContentModel(parser, model);
}

static int external(XML_Parser parser, const char *context, const char *base, const char *system, const char *id) {
    const char *body = context ? "<p:in a='&short;'>text</p:in>" : "<!ENTITY outer 'more'><!ATTLIST in b CDATA 'c'>";
    XML_Parser inner = XML_ExternalEntityParserCreate(parser, context, NULL);
    int status = XML_Parse(inner, body, strlen(body), 1);
    XML_ParserFree(inner);
    return status;
}

static void put_document(void) {
    put("<?xml version='1.0'?><!DOCTYPE root SYSTEM 'root.dtd' [<!ELEMENT root (a|(b,c+)|d*)*><!ELEMENT a (#PCDATA)>");
    put("<!ELEMENT wide (first");
    for (int i = 0; i < 40; i++) put("|w%d", i);
    put(")><!ENTITY short '%s'><!ENTITY nested '<b>&short;</b>'><!ENTITY file SYSTEM 'file.xml'>", word());
    put("<!ENTITY %% part '<!ELEMENT b EMPTY>'>%%part;<!NOTATION n SYSTEM 'n'><!ATTLIST root id ID #IMPLIED");
    for (int i = 0; i < 12; i++) put(" d%d %s 'x'", i, i % 2 ? "CDATA" : "(x|y)");
    put(">]><root xmlns='urn:%s'", word());
    put(" xmlns:p='urn:%s' p:a='&short;' id=' i '>&nested;&file;<?target data?>", word());
    for (int i = 0; i < 4; i++) put("<q:%s xmlns:q='urn:q%d' q:a='1' p:b='2'/>", word(), i);
    put_xml(3);
    put("<long a='%01500d'/></root>", 7);
}

int main(void) {
    for (int round = 0; round < 6; round++) {
        XML_Parser parser = round & 1 ? XML_ParserCreateNS(NULL, '|') : XML_ParserCreate("UTF-8");
        for (int use = 0; use < 3; use++) {
            XML_SetHashSalt(parser, 1);
            XML_UseParserAsHandlerArg(parser);
            XML_SetParamEntityParsing(parser, XML_PARAM_ENTITY_PARSING_ALWAYS);
            XML_SetExternalEntityRefHandler(parser, external);
            if (use != 1) {
                XML_SetBase(parser, word());
                XML_SetElementHandler(parser, start, name_only);
                XML_SetCharacterDataHandler(parser, characters);
                XML_SetCommentHandler(parser, name_only);
                XML_SetProcessingInstructionHandler(parser, two_names);
                XML_SetNamespaceDeclHandler(parser, two_names, name_only);
                XML_SetElementDeclHandler(parser, declaration);
            }
            put_document();
            char *input = take_text(round * 3 + use);
            for (size_t at = 0, size = strlen(input), step; at < size; at += step) {
                step = 1 + below(900);
                if (step > size - at) step = size - at;
                if (XML_Parse(parser, input + at, step, at + step == size) != XML_STATUS_OK) {
                    printf("\nerror: %s\n", XML_ErrorString(XML_GetErrorCode(parser)));
                    break;
                }
            }
            free(input);
            if (use < 2) XML_ParserReset(parser, NULL);
        }
        XML_ParserFree(parser);
    }
}

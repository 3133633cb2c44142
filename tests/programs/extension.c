/* A Python extension whose buffer runs over an object that it holds. */
#include <Python.h>

static struct { char label[16]; PyObject *held; } box;

static PyObject *hold(PyObject *module, PyObject *object) {
    box.held = Py_NewRef(object);
    Py_RETURN_NONE;
}

static PyObject *label(PyObject *module, PyObject *text) {
    strcpy(box.label, PyUnicode_AsUTF8(text));
    Py_RETURN_NONE;
}

static PyObject *held(PyObject *module, PyObject *unused) { return Py_NewRef(box.held); }

/* The second word of every object is its type. */
static PyObject *stamp(PyObject *module, PyObject *object) {
    ((long *)object)[1] = 0x5757575757;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"hold", hold, METH_O}, {"label", label, METH_O}, {"held", held, METH_NOARGS}, {"stamp", stamp, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "extension", NULL, -1, methods};

PyMODINIT_FUNC PyInit_extension(void) { return PyModule_Create(&definition); }

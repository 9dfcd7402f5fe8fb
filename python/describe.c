/* fedmq._describe: builds fedmq_tensor_t from NumPy arrays. This loop is in C because getting an
 * array's address in Python takes longer than sending a small array. */
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <fedmq_types.h>
#include <numpy/arrayobject.h>

/* The borrowed dtype code of an array that the library can read in place; else nullptr. */
static PyObject *get_dtype_code(PyObject *value, PyObject *codes)
{
    if (!PyArray_CheckExact(value) || !PyArray_IS_C_CONTIGUOUS((PyArrayObject *)value))
        return nullptr;
    return PyDict_GetItem(codes, (PyObject *)PyArray_DESCR((PyArrayObject *)value));
}

static const char *get_name_text(PyObject *name)
{
    if (!PyUnicode_Check(name)) {
        PyErr_Format(PyExc_TypeError, "params: the name %R is not a str", name);
        return nullptr;
    }
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(name, &length);
    if (text && strlen(text) == (size_t)length)
        return text;
    PyErr_Format(PyExc_ValueError, "params: the name %R has a NUL or a lone surrogate", name);
    return nullptr;
}

/* Converts values that need it, and counts all dimensions. -1, with an exception set, on
 * failure. */
static Py_ssize_t convert_values(PyObject *names, PyObject *values, PyObject *codes,
                                 PyObject *convert)
{
    Py_ssize_t dimension_count = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(values); i++) {
        PyObject *value = PyList_GetItem(values, i);
        if (!get_dtype_code(value, codes)) {
            value = PyObject_CallFunctionObjArgs(convert, PyList_GetItem(names, i), value, nullptr);
            if (!value || PyList_SetItem(values, i, value) < 0)
                return -1;
        }
        dimension_count += PyArray_NDIM((PyArrayObject *)value);
    }
    return dimension_count;
}

static bool fill_tensors(fedmq_tensor_t *tensors, uint64_t *dimensions, PyObject *names,
                         PyObject *values, PyObject *codes)
{
    for (Py_ssize_t i = 0; i < PyList_Size(values); i++) {
        const char *name = get_name_text(PyList_GetItem(names, i));
        if (!name)
            return false;
        auto array = (PyArrayObject *)PyList_GetItem(values, i);
        fedmq_dtype_t dtype = PyLong_AsLong(get_dtype_code((PyObject *)array, codes));
        tensors[i] =
            (fedmq_tensor_t){name, dtype, PyArray_NDIM(array), dimensions, PyArray_DATA(array)};
        for (int axis = 0; axis < PyArray_NDIM(array); axis++)
            *dimensions++ = PyArray_DIM(array, axis);
        /* An item of a type narrower than a byte is a group of values that fills whole bytes. */
        if (tensors[i].rank > 0)
            dimensions[-1] *= dtype == FEDMQ_F4                                  ? 2
                              : dtype == FEDMQ_F6_E2M3 || dtype == FEDMQ_F6_E3M2 ? 4
                                                                                 : 1;
    }
    return true;
}

/* The contract is in fedmq/_describe.pyi. */
static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *names, *values, *codes, *convert;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O", &PyList_Type, &names, &PyList_Type, &values,
                          &PyDict_Type, &codes, &convert))
        return nullptr;
    if (PyList_Size(names) != PyList_Size(values))
        return PyErr_Format(PyExc_ValueError, "params: the names and values differ in number");
    Py_ssize_t dimension_count = convert_values(names, values, codes, convert);
    if (dimension_count < 0)
        return nullptr;

    /* The shapes follow the tensors, aligned also where a tensor's size is no multiple of 8. */
    size_t shapes_offset = (PyList_Size(values) * sizeof(fedmq_tensor_t) + 7) / 8 * 8;
    PyObject *table = PyByteArray_FromStringAndSize(
        nullptr, (Py_ssize_t)(shapes_offset + dimension_count * sizeof(uint64_t)));
    if (!table)
        return nullptr;
    char *bytes = PyByteArray_AsString(table);
    if (!fill_tensors((fedmq_tensor_t *)bytes, (uint64_t *)(bytes + shapes_offset), names, values,
                      codes))
        Py_CLEAR(table);
    return table;
}

PyMODINIT_FUNC PyInit__describe(void);

PyMODINIT_FUNC PyInit__describe(void)
{
    static PyMethodDef methods[] = {{"describe", describe, METH_VARARGS, nullptr}, {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "fedmq._describe",
                                 .m_methods = methods};
    import_array();
    return PyModule_Create(&module);
}

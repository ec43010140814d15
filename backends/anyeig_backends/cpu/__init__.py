def accelerate(host, primitive, arrays, options):
    return primitive(host, *arrays, **options)
def route(shape):
    return "lapack", ""
def default_thread_count():
    return 1

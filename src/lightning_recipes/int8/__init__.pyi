from .module import Int8Module as Int8Module

"""One `Backbone` subclass per architecture."""

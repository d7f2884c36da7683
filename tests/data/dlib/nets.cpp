// Writes nets as .dat and .xml, each with its outputs as .txt. The inputs come from noise().
// g++ -std=c++14 nets.cpp -ldlib -lblas -llapack -lpthread && ./a.out
// With dlib 20 and -DDLIB_20 it writes only version20.* and tokens.*, which have what 19.24 lacks or saves otherwise.
#include <dlib/dnn.h>
using namespace dlib;

double noise(long i) { return std::sin(0.1 * i * i); }

template <class Net, class Pixel = float> void write(std::string name, double scale = 1, double offset = 0) {
    Net net;
    std::vector<matrix<Pixel>> images(4, matrix<Pixel>(8, 6));
    long i = 0;
    for (auto& image : images)
        for (auto& pixel : image) pixel = offset + scale * noise(i++);
    resizable_tensor x;
    net.to_tensor(images.begin(), images.end(), x);
    net.subnet().forward(x);
    visit_computational_layers(net, [&](auto& l) {
        for (auto& value : l.get_layer_params()) value += noise(i++) / 4;
    });
    net.subnet().forward(x);  // which moves batch norm's statistics
    std::ofstream out(name + ".txt");
    out.precision(9);
    for (auto& image : images) {  // one at a time, so that batch norm uses them
        net.to_tensor(&image, &image + 1, x);
        for (float value : net.subnet().forward(x)) out << value << " ";
        out << "\n";
    }
    if (name != "uncleaned") net.clean();
    serialize(name + ".dat") << net;
    net_to_xml(net, name + ".xml");
}

using floats = input<matrix<float>>;
template <class S> using block = relu<add_prev1<bn_con<con<2, 3, 3, 1, 1, tag1<S>>>>>;
template <class S> using down = add_prev2<avg_pool<2, 2, 2, 2, skip1<tag2<con<3, 3, 3, 2, 2, tag1<S>>>>>>;
template <class S> using plain = htan<con<2, 1, 1, 1, 1, S>>;
template <class S> using repeats = down<repeat<1, block, repeat<2, plain, repeat<3, block, repeat<2, block, plain<S>>>>>>;

template <class S> using near = mish<con<2, 1, 1, 1, 1, S>>;
template <class S> using wide = smelu<con<2, 3, 3, 1, 1, S>>;
template <class S> using excited = scale1<sig<fc<4, avg_pool_everything<tag1<S>>>>>;
template <class S> using gated = mult_prev1<sig<con<4, 1, 1, 1, 1, tag1<S>>>>;
template <class S> using rescaled = scale_prev2<skip1<tag2<fc<4, tag1<S>>>>>;
template <class S> using u = concat2<tag3, tag4, tag4<resize_prev_to_tagged<tag3, con<2, 3, 3, 2, 2, tag3<S>>>>>;
template <class S> using moved = extract<5, 2, 3, 2, reorg<resize_to<6, 4, upsample<2, S>>>>;
template <class S> using dense = concat2<tag1, tag3, tag3<plain<concat2<tag1, tag2, tag2<plain<tag1<S>>>>>>>;
template <class S> using crossing = add_prev2<add_prev1<plain<tag2<plain<tag1<dense<S>>>>>>>;

int main() {
#ifdef DLIB_20
    write<loss_mean_squared_per_pixel<reshape_to<1, 6, 8, softmaxm<linear<8, transpose<
        slice<1, 2, 0, 2, 5, 3, rms_norm<layer_norm<relu<con<3, 3, 3, 1, 1, floats>>>>>>>>>>>("version20");
    write<loss_multiclass_log<fc<3, positional_encodings<embeddings<11, 4, floats>>>>>("tokens", 5, 5.5);
#else
    write<loss_multiclass_log<fc<3, bn_fc<fc_no_bias<4, avg_pool_everything<repeats<floats>>>>>>>("repeats");
    write<loss_binary_log<fc<1, prelu<repeat<2, block, block<floats>>>>>>("uncleaned");
    write<loss_mean_squared_per_channel_and_pixel<2, l2normalize<softmax_all<moved<layer_norm<u<
        rescaled<gated<excited<clipped_relu<inception2<near, wide, floats>>>>>>>>>>>>("branches", 4);
    write<loss_binary_log<fc<1, add_layer<avg_pool_<3, 3, 2, 1, 1, 1>, crossing<plain<floats>>>>>>("crossing");
    write<loss_binary_log<fc<1, skip1<fc<2, tag1<plain<floats>>>>>>>("heads");
    write<loss_multiclass_log<softmax<fc<3, input<matrix<unsigned char>>>>>, unsigned char>("pixels", 127, 128);
#endif
}

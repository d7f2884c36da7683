// Writes dlib_layers.xml and dlib_layers.json: a net of every layer that import_dlib reads, and its outputs.
// g++ -std=c++14 dlib_layers.cpp -ldlib -lblas -llapack -lpthread && ./a.out
#include <dlib/dnn.h>
using namespace dlib;

template <class S> using block = relu<add_prev1<affine<con<3, 3, 3, 1, 1, prelu<con<2, 1, 3, 1, 1, tag1<S>>>>>>>;
// The two sides of this sum differ in channels and in size, and dlib pads them with zeros.
template <class S> using down = add_prev2<avg_pool<2, 2, 2, 2, skip1<tag2<gelu<con<4, 3, 3, 2, 2, tag1<S>>>>>>>;
template <class S> using near = htan<con<2, 1, 1, 1, 1, S>>;
template <class S> using wide = max_pool<3, 3, 1, 1, S>;
template <class S> using body = elu<cont<2, 2, 3, 2, 1, inception2<near, wide, leaky_relu<down<block<S>>>>>>;
template <class S> using pooled = add_prev4<avg_pool_everything<skip3<tag4<max_pool_everything<tag3<S>>>>>>;
template <class S> using head = fc_no_bias<3, sig<multiply<affine<fc<5, softmax<silu<con<4, 1, 1, 1, 1, S>>>>>>>>;
template <class S> using both = concat2<tag6, tag7, tag7<fc<3, skip5<tag6<pooled<tag5<S>>>>>>>;

int main() {
    loss_multiclass_log<head<both<affine<body<input_rgb_image>>>>> net;
    int n = 0;
    visit_computational_layers(net, [&](affine_& l) { l = affine_(n++ < 2 ? FC_MODE : CONV_MODE); });
    visit_computational_layers(net, [](leaky_relu_& l) { l = leaky_relu_(0.2); });
    dlib::rand random;
    std::vector<matrix<rgb_pixel>> images(3, matrix<rgb_pixel>(8, 10));
    for (auto& image : images)
        for (auto& pixel : image)
            pixel = rgb_pixel(random.get_random_8bit_number(), random.get_random_8bit_number(), random.get_random_8bit_number());
    net(images);
    visit_computational_layers(net, [&](auto& l) {
        for (auto& value : l.get_layer_params()) value = random.get_random_gaussian() / 3;
    });
    visit_computational_layers(net, [&](affine_& l) {
        for (auto& value : l.get_gamma()) value = 1 + random.get_random_gaussian() / 3;
        for (auto& value : l.get_beta()) value = random.get_random_gaussian() / 3;
    });
    resizable_tensor x;
    net.to_tensor(images.begin(), images.end(), x);
    const tensor& y = net.subnet().forward(x);
    net_to_xml(net, "dlib_layers.xml");

    std::ofstream out("dlib_layers.json");
    out.precision(9);
    const char* gap = "{\"pixels\": [";
    for (auto& image : images)
        for (auto& p : image) out << std::exchange(gap, ", ") << +p.red << ", " << +p.green << ", " << +p.blue;
    gap = "],\n \"outputs\": [";
    for (float value : y) out << std::exchange(gap, ", ") << value;
    out << "]}\n";
}
